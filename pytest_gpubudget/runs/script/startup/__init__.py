"""A folder for PYTHONPATH. It holds nothing else, as the script could import whatever is here."""
