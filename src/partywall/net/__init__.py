"""HTTP/1.1 on asyncio and llhttp, with exact control of when bytes leave and a record of when they came."""
