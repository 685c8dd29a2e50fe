#!/bin/sh
# A script for trtexec, with one word added. usage: trtexec.sh MODEL.onnx, whose input is x[batch, 24]
set -e
tempra trtexec --onnx="$1" --saveEngine=model.plan --fp16 --skipInference \
  --minShapes=x:1x24 --optShapes=x:8x24 --maxShapes=x:32x24 --memPoolSize=workspace:1024
tempra trtexec --loadEngine=model.plan --shapes=x:16x24 --useCudaGraph --duration=1 | grep Throughput
