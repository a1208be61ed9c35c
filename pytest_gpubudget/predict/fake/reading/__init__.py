"""What code gets when it reads a tensor without values, so that it decides nothing by them."""
