"""The tracer's weights, its checkpoint and its exact answer. A bundle carries it: only numpy and safetensors."""
