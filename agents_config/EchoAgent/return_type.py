from pydantic import BaseModel, Field  # works without pydantic, too


class Echo(BaseModel):
    content: str = Field(description="The message, unchanged.")
