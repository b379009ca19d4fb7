"""Several processes behind one port.

Workers do the Python that fills a core: HTTP, decoding and JSON. The coordinator alone has the
model, γ and the state, so there is nothing to keep in step, and one CUDA context.
"""
