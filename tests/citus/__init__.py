"""The store on distributed schemas. These run only if `CITUS_URL` names the coordinator of a cluster."""
