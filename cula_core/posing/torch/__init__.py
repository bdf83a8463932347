"""Makes torch's CPU tensors pass for CUDA ones. A torch without CUDA never asks the driver, so it is posed apart.

These are patches of attributes, since a torch function mode is off in backward passes and custom ops. Torch's
own Python code is told the truth, so that it goes on choosing its CPU paths.
"""
