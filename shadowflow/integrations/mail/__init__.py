"""Mail: one channel for smtplib and for all Django backends."""
