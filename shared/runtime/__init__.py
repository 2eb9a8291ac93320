"""What any of our processes needs: logs, metrics, traces, memory limits, sockets and threads' inboxes."""
