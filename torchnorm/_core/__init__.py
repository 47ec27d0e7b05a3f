"""The way from a layer's call to the kernels. docs/architecture.md follows it, from route.py on."""
