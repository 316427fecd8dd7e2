"""The files of onnxruntime-training's on-device API, written without that package.

artifacts    writing all four
models       the training and evaluation models, with ortgrad's gradients
optimizer    the optimizer model
checkpoint   the weights and the optimizer's state
"""
