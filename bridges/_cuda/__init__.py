"""The only code that calls the CUDA driver. Importing it loads no GPU library."""
