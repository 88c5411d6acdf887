"""Reading a network from the torch functions that it calls."""
