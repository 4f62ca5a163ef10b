-- Follows the common table expression `target`, which has the table's oid.
attributes AS (
  SELECT a.* FROM pg_attribute a JOIN target ON a.attrelid = target.oid WHERE a.attnum > 0 AND NOT a.attisdropped
),
definitions(rank, name, definition) AS (
  SELECT CASE WHEN i.indisprimary THEN 0 ELSE 1 END, c.relname, jsonb_build_object(
    'kind', CASE
      WHEN i.indisprimary THEN 'primary_key'
      WHEN i.indpred IS NULL AND i.indexprs IS NULL THEN 'unique'
      ELSE 'partial_unique' END,
    -- The columns past indnkeyatts are those of INCLUDE.
    'columns', ARRAY(
      SELECT a.attname FROM unnest(i.indkey) WITH ORDINALITY k(attnum, ordinal) JOIN attributes a USING (attnum)
      WHERE k.ordinal <= i.indnkeyatts ORDER BY k.ordinal))
  FROM pg_index i JOIN target ON i.indrelid = target.oid JOIN pg_class c ON c.oid = i.indexrelid
  -- An exclusion constraint, such as WITHOUT OVERLAPS, can have an index that is marked unique.
  WHERE i.indisunique AND NOT i.indisexclusion
  UNION ALL
  SELECT 2, c.conname, jsonb_build_object(
    'kind', 'foreign_key',
    'columns', keys.own_names,
    'table', format('%I.%I', n.nspname, r.relname),
    'referenced_columns', keys.referenced_names,
    'is_comparable', keys.is_comparable AND has_schema_privilege(n.oid, 'USAGE'))
  FROM pg_constraint c JOIN target ON c.conrelid = target.oid
  JOIN pg_class r ON r.oid = c.confrelid JOIN pg_namespace n ON n.oid = r.relnamespace
  CROSS JOIN LATERAL (
    SELECT array_agg(a.attname ORDER BY k.ordinal) AS own_names, array_agg(f.attname ORDER BY k.ordinal) AS referenced_names,
      bool_and(has_column_privilege(f.attrelid, f.attnum, 'SELECT') AND (
        -- Category R is a range, which a temporal foreign key tests for containment.
        (a.atttypid = f.atttypid AND t.typcategory <> 'R')
        OR ARRAY[a.atttypid, f.atttypid] <@ CAST(CAST('{int2,int4,int8,numeric}' AS regtype[]) AS oid[])
        OR ARRAY[a.atttypid, f.atttypid] <@ CAST(CAST('{text,varchar}' AS regtype[]) AS oid[])
      )) AS is_comparable
    FROM unnest(c.conkey, c.confkey) WITH ORDINALITY k(own_number, referenced_number, ordinal)
    JOIN attributes a ON a.attnum = k.own_number JOIN pg_type t ON t.oid = a.atttypid
    JOIN pg_attribute f ON f.attrelid = c.confrelid AND f.attnum = k.referenced_number
  ) keys
  -- A key that references a partitioned table has a child constraint for each partition.
  WHERE c.contype = 'f' AND NOT EXISTS (SELECT FROM pg_constraint p WHERE p.oid = c.conparentid AND p.conrelid = c.conrelid)
  UNION ALL
  SELECT 3, c.conname, jsonb_build_object(
    'kind', 'check',
    'columns', ARRAY(SELECT a.attname FROM attributes a WHERE a.attnum = ANY (c.conkey) ORDER BY a.attnum),
    'expression', pg_get_expr(c.conbin, c.conrelid),
    'is_validated', c.convalidated,
    -- Postgres records no dependency on a built-in object. Attribute 0 is the whole row.
    'is_builtin', coalesce(0 < ALL (c.conkey), true) AND NOT EXISTS (
      SELECT FROM pg_depend d WHERE d.classid = CAST('pg_constraint' AS regclass) AND d.objid = c.oid
        AND d.refclassid IN (CAST('pg_proc' AS regclass), CAST('pg_operator' AS regclass))))
  FROM pg_constraint c JOIN target ON c.conrelid = target.oid WHERE c.contype = 'c'
  UNION ALL
  SELECT 4, t.typname, jsonb_build_object(
    'kind', 'enum',
    'columns', ARRAY[a.attname],
    'labels', ARRAY(SELECT e.enumlabel FROM pg_enum e WHERE e.enumtypid = t.oid ORDER BY e.enumsortorder))
  FROM attributes a JOIN pg_type t ON t.oid = a.atttypid WHERE t.typtype = 'e'
  UNION ALL
  SELECT 5, a.attname, jsonb_build_object('kind', 'not_null', 'columns', ARRAY[a.attname])
  FROM attributes a WHERE a.attnotnull
)
SELECT CAST(definition || jsonb_build_object('name', name) AS text) AS definition
FROM definitions ORDER BY rank, name, 1
