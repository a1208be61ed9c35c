"""Figures over time: `sources` reads them, `trends` judges them, `views` shows them."""
