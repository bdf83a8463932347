from cula_core.plugin import Backend

backend = Backend("nvvm", priority=100, api=1)
