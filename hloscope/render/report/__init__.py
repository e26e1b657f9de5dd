"""The offline HTML pages, and the data behind them."""
