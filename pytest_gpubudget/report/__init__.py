"""The report as a document, and its renderings. Nothing here decides a verdict."""
