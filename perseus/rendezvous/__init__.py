"""How ranks find each other: which launcher started them, and the store that it offers."""
