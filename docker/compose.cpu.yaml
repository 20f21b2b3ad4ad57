# On top of compose.yaml: the slim base, and no GPUs.
services:
  critic:
    image: nemo-like-aligner:cpu
    build:
      args:
        BASE_IMAGE: python:3.15-slim
    deploy: !reset null
  actor:
    image: nemo-like-aligner:cpu
    deploy: !reset null
