"""An agent's periods, its forecast of requests, and the time that its workers share."""
