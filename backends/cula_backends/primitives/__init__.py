from cula_core.plugin import Backend

backend = Backend("primitives", priority=300, api=1)
