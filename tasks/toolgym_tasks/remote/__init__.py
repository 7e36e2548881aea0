"""Tasks that a server plays: `toolgym host`, any OpenEnv server, or a NeMo Gym resource server."""
