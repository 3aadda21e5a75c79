# One process.
name: single
timeout_minutes: 30.0 # how long a rank waits for the others in one exchange
