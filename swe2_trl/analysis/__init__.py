"""Reading runs, and showing them to people."""
