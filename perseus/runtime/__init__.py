"""A rank's running job: its engine, communicators and failures. Importing it loads no torch."""
