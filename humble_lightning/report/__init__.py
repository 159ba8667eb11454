"""Tables, figures, the dashboard and comparisons, all made from ``Results``."""
