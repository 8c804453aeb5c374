CREATE TABLE meta (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE accounts (name TEXT PRIMARY KEY, used INTEGER NOT NULL, ends_at REAL NOT NULL);
INSERT INTO meta VALUES ('secret', X'61207365637265742074686174206f6e6c7920746573747320757365');
INSERT INTO accounts VALUES
  ('rate:blog', 7, 4000000000.5),
  ('requests:blog', 99, 4000000000.5),
  ('tokens:blog', 1234, 4000000000.5),
  ('leakage:blog', 2500, 4000000000.5),
  ('overruns:main', 13000, 4000000000.5);
PRAGMA user_version = 1;
