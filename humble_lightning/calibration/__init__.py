"""The mathematics of temperatures, gates and conformal sets."""
