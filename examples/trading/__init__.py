"""A small trading stack: price bars, a market to act in, and the models that learn from them."""
