"""`gpubudget selfcheck`: one offline campaign that holds the plugin against a real card."""
