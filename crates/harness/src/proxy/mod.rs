//! A relay between two iWARP endpoints that understands MPA, and commits faults on request.
