"""The baseline store: `format` reads and writes one file's text, `store` keeps the folder."""
