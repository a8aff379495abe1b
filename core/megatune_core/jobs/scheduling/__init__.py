"""The queue: a job's statuses, the workers and their leases, and the short requests that they answer between jobs."""
