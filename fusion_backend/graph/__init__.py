"""From Dynamo's graph to a trace of ATen calls, with what is known about each."""
