"""How ranks find each other under each launcher, and what they say when they cannot."""
