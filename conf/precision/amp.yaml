# The best that the device does natively: bf16, else fp16, else fp32 with a notice.
name: amp
