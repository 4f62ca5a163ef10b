# One of Lakegate's functions, with its own role and log group.

variable "plan" {
  description = "The whole plan, with its account and region filled in."
  type        = any
}

variable "plan_directory" {
  description = "The directory that holds the plan and its zips."
  type        = string
}

variable "function" {
  description = "The function's entry in the plan."
  type        = any
}

variable "policy" {
  description = "The function's IAM statements, with their account and region filled in."
  type        = any
}

variable "tags" {
  description = "The deployment's tags."
  type        = map(string)
}

module "role" {
  source = "../role"

  deployment = var.plan.name
  service    = "lambda"
  statements = var.policy
  tags       = var.tags
}

resource "aws_cloudwatch_log_group" "this" {
  name              = "/aws/lambda/${var.function.name}"
  retention_in_days = var.plan.log_retention_days
  tags              = var.tags
}

resource "aws_lambda_function" "this" {
  function_name    = var.function.name
  role             = module.role.arn
  runtime          = "provided.al2023"
  handler          = "bootstrap"
  architectures    = [var.plan.architecture]
  filename         = "${var.plan_directory}/${var.function.zip}"
  source_code_hash = filebase64sha256("${var.plan_directory}/${var.function.zip}")
  memory_size      = var.function.memory_mb
  timeout          = var.function.timeout_seconds
  tags             = var.tags

  ephemeral_storage {
    size = var.function.storage_mb
  }

  environment {
    variables = var.plan.environment
  }

  dynamic "vpc_config" {
    for_each = var.function.vpc[*]

    content {
      subnet_ids         = vpc_config.value.subnets
      security_group_ids = vpc_config.value.security_groups
    }
  }

  depends_on = [aws_cloudwatch_log_group.this]
}

output "name" {
  description = "The function's name."
  value       = aws_lambda_function.this.function_name
}

output "arn" {
  description = "The function's ARN."
  value       = aws_lambda_function.this.arn
}

output "role_arn" {
  description = "The ARN of the function's role."
  value       = module.role.arn
}
