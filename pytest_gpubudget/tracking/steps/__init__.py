"""Finding the steps of training code that does not mark them."""
