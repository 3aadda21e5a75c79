# Training under float16 autocast, with a gradient scaler.
name: fp16
