from cula_core.plugin import Backend

backend = Backend("cute", priority=400, api=1)
