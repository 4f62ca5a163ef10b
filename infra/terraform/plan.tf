data "aws_partition" "current" {}

data "aws_region" "current" {}

data "aws_caller_identity" "current" {
  lifecycle {
    postcondition {
      condition     = coalesce(local.raw_plan.account, self.account_id) == self.account_id
      error_message = "${local.raw_plan.name} belongs in account ${coalesce(local.raw_plan.account, "-")}, not ${self.account_id}."
    }

    precondition {
      condition     = coalesce(local.raw_plan.region, data.aws_region.current.region) == data.aws_region.current.region
      error_message = "${local.raw_plan.name} belongs in region ${coalesce(local.raw_plan.region, "-")}, not ${data.aws_region.current.region}."
    }
  }
}

locals {
  partition = data.aws_partition.current.partition
  region    = data.aws_region.current.region
  account   = data.aws_caller_identity.current.account_id

  plan_json = file("${var.plan_directory}/plan.json")

  # Known before anything is read from AWS, so `for_each` may use it. Tags are the user's text, and come from here too.
  raw_plan = jsondecode(local.plan_json)
  tags     = local.raw_plan.tags

  # With the partition, region and account placeholders resolved.
  plan = jsondecode(replace(replace(replace(local.plan_json,
    "@@partition@@", local.partition),
    "@@region@@", local.region),
    "@@account@@", local.account)
  )
}
