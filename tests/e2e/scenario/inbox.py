"""An SQS queue that captures what is published to an SNS topic or to the event bus."""

import json

from stack.aws import Aws

from .case import Json


class Inbox:
    def __init__(self, aws: Aws, name: str) -> None:
        self._aws, self._name, self._sqs = aws, name, aws.create_client("sqs")
        self._url = self._sqs.create_queue(QueueName=name)["QueueUrl"]
        attributes = self._sqs.get_queue_attributes(QueueUrl=self._url, AttributeNames=["QueueArn"])
        self._arn = attributes["Attributes"]["QueueArn"]
        self._received: list[Json] = []

    def subscribe_to_new_topic(self) -> None:
        sns = self._aws.create_client("sns")
        sns.subscribe(TopicArn=sns.create_topic(Name=self._name)["TopicArn"], Protocol="sqs", Endpoint=self._arn)

    def subscribe_to_events(self, pattern: Json) -> None:
        events = self._aws.create_client("events")
        events.put_rule(Name=self._name, EventPattern=json.dumps(pattern))
        events.put_targets(Rule=self._name, Targets=[{"Id": "inbox", "Arn": self._arn}])

    def receive_messages(self) -> list[Json]:
        """Polls the queue, and returns all messages received so far."""
        for message in self._sqs.receive_message(QueueUrl=self._url, MaxNumberOfMessages=10).get("Messages", []):
            self._received.append(json.loads(message["Body"]))
            self._sqs.delete_message(QueueUrl=self._url, ReceiptHandle=message["ReceiptHandle"])
        return self._received
