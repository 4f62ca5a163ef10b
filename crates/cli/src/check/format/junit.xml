<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="lakegate" tests="{{ tests }}" failures="{{ failures }}" errors="{{ errors }}">
{%- for suite in suites %}
  <testsuite name="{{ suite.name }}" tests="{{ suite.cases | length }}" failures="{{ suite.failures }}" errors="{{ suite.errors }}">
  {%- for case in suite.cases %}
    <testcase name="{{ case.name }}" classname="{{ suite.name }}">
    {%- if case.verdict in ["pass", "warn"] %}
      <system-out>{{ case.verdict }}: {{ case.message }}
{{ case.details }}</system-out>
    {%- else %}{% set element = "error" if case.verdict == "error" else "failure" %}
      <{{ element }} type="{{ case.verdict }}" message="{{ case.message }}">{{ case.message }}
{{ case.details }}</{{ element }}>
    {%- endif %}
    </testcase>
  {%- endfor %}
  </testsuite>
{%- endfor %}
</testsuites>
