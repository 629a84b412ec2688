"""SQL recording and replay, shared by `effects.database`, Django and SQLAlchemy."""
