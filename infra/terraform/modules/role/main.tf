# A role that one AWS service assumes.

variable "deployment" {
  description = "Starts the role's name. The rest is generated, so that no name is too long or taken in another region."
  type        = string
}

variable "service" {
  description = "The service's name, such as `lambda`."
  type        = string
}

variable "source_account" {
  description = "The only account for which the service may assume the role, where the service supports that guard."
  type        = string
  default     = null
}

variable "statements" {
  description = "IAM statements, from the plan."
  type        = any
}

variable "has_statements" {
  description = "IAM rejects an empty policy, and `count` must know before the statements' account is known."
  type        = bool
  default     = true
}

variable "tags" {
  description = "The deployment's tags."
  type        = map(string)
}

resource "aws_iam_role" "this" {
  name_prefix = "${var.deployment}-"
  tags        = var.tags
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [merge(
      { Effect = "Allow", Principal = { Service = "${var.service}.amazonaws.com" }, Action = "sts:AssumeRole" },
      var.source_account == null ? {} : { Condition = { StringEquals = { "aws:SourceAccount" = var.source_account } } },
    )]
  })
}

resource "aws_iam_role_policy" "this" {
  count = var.has_statements ? 1 : 0

  name   = "lakegate"
  role   = aws_iam_role.this.id
  policy = jsonencode({ Version = "2012-10-17", Statement = var.statements })
}

output "arn" {
  description = "Available once the role has its policy."
  value       = aws_iam_role.this.arn
  depends_on  = [aws_iam_role_policy.this]
}
