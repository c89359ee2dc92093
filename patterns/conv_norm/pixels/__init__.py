"""A large convolution and what follows it in one kernel, for inference. A pixel is a row of channels."""
