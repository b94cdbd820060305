"""Every private name of torch that Perseus uses, and every patch that it applies."""
