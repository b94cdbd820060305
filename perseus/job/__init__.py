"""Who this rank is, who the others are, and how it reaches them."""
