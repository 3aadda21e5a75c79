"""One job, from claiming its folder to recording its outcome."""
