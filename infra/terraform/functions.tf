# Each callee is created before its caller: task functions, state machines, the functions that start them, triggers.

module "task_functions" {
  source   = "./modules/function"
  for_each = { for key, function in local.raw_plan.functions : key => function if !function.asynchronous }

  plan           = local.plan
  plan_directory = var.plan_directory
  function       = each.value
  policy         = local.plan.functions[each.key].policy
  tags           = local.tags

  depends_on = [aws_s3_bucket_policy.work]
}

module "triggered_functions" {
  source   = "./modules/function"
  for_each = { for key, function in local.raw_plan.functions : key => function if function.asynchronous }

  plan           = local.plan
  plan_directory = var.plan_directory
  function       = each.value
  policy         = local.plan.functions[each.key].policy
  tags           = local.tags

  depends_on = [aws_s3_bucket_policy.work, aws_sfn_state_machine.pipeline]
}

resource "aws_lambda_function_event_invoke_config" "on_failure" {
  for_each = module.triggered_functions

  function_name                = each.value.name
  maximum_event_age_in_seconds = 6 * 60 * 60
  maximum_retry_attempts       = 2

  destination_config {
    on_failure {
      destination = aws_sqs_queue.dead_letters.arn
    }
  }
}

locals {
  functions = merge(module.task_functions, module.triggered_functions)
}
