# Five steps on the CPU in a temporary folder, each one logged, with a traceback at the first NaN.
trainer:
  accelerator: cpu
  devices: 1
  fast_dev_run: 5
  detect_anomaly: true
  log_every_n_steps: 1
