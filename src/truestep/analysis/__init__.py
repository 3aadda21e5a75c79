"""Groups runs into settings, and scores and ranks them. Nothing here draws or imports torch."""
