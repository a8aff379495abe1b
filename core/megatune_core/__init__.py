"""What the API and the workers share: settings, tables, the job lifecycle, storage and the queue."""
