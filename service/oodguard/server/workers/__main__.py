import signal

# Ctrl+C reaches the whole process group, and must not break into the imports.
signal.signal(signal.SIGINT, signal.SIG_DFL)

from oodguard.server.workers.worker import main  # noqa: E402

main()
